"""The kinds of value that the sections are made of."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)
from pydantic_core import core_schema

from automc.config._code import is_reference, split_hub
from automc.config._units import parse_bytes, parse_seconds


class Section(BaseModel):
    """A frozen part of the config, which refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class SubkeyError(ValueError):
    """A problem with one key of the mapping that is being validated."""

    def __init__(self, key: object, message: str) -> None:
        super().__init__(message)
        self.key = key


def expecting(words: str) -> WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"expected {words}, got {value!r}") from None

    return WrapValidator(validate)


def _reference(text: str) -> str:
    if not is_reference(text):
        raise ValueError(f"expected file.py:name or package.module:name, got {text!r}")
    return text


def _local(path: str) -> str:
    if "://" in path:
        raise ValueError(f"expected a path on this machine, got {path!r}")
    return path


class OneOrMore:
    """Marks a list whose brackets may be left out when it has one item."""

    @staticmethod
    def __get_pydantic_core_schema__(source: type, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        return core_schema.no_info_before_validator_function(
            lambda value: value if isinstance(value, list | tuple) else [value], handler(source)
        )

    @staticmethod
    def __get_pydantic_json_schema__(schema: core_schema.CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        listed = handler(schema)
        return {"anyOf": [listed, listed["items"]]}


# Numbers are strict, or `true` would pass for 1.
Whole = Annotated[int, Field(strict=True)]
Number = Annotated[float, Field(strict=True)]
Count = Annotated[Whole, Field(ge=1)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Text = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
Reference = Annotated[str, AfterValidator(_reference)]
ModelSource = Annotated[str, AfterValidator(lambda text: text if split_hub(text) else _reference(text))]
Seconds = Annotated[float, BeforeValidator(parse_seconds, json_schema_input_type=str | float)]
Bytes = Annotated[int, BeforeValidator(parse_bytes, json_schema_input_type=str | int)]
LocalPath = Annotated[Text, AfterValidator(_local)]
CountOrAuto = Annotated[Count | Literal["auto"], expecting("a whole number from 1, or auto")]
_ASCENDING = AfterValidator(lambda values: tuple(sorted(set(values))))
WeightBits = Annotated[tuple[Literal[2, 3, 4, 5, 6, 7, 8, 16, 32], ...], Field(min_length=1), OneOrMore, _ASCENDING]
ActivationBits = Annotated[tuple[Literal[4, 5, 6, 7, 8, 32], ...], Field(min_length=1), OneOrMore, _ASCENDING]
Ratios = Annotated[tuple[Annotated[Number, Field(ge=0, le=0.99)], ...], Field(min_length=1), OneOrMore, _ASCENDING]
