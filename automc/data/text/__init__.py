"""The data of tasks whose targets belong to texts: pairs, queries, tags and answers."""

from automc.data.text._answers import AnswerTargets, Question
from automc.data.text._defaults import with_text_columns
from automc.data.text._format import TextTargets
from automc.data.text._relevance import RelevanceTargets
from automc.data.text._sentences import SentenceTargets
from automc.data.text._tags import UNTAGGED, TagTargets
from automc.data.text._windows import Windows, load_windows, spread

__all__ = [
    "UNTAGGED",
    "AnswerTargets",
    "Question",
    "RelevanceTargets",
    "SentenceTargets",
    "TagTargets",
    "TextTargets",
    "Windows",
    "load_windows",
    "spread",
    "with_text_columns",
]
