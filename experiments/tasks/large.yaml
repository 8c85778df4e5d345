model: {source: growth.py:big, args: {blocks: 12}}
data: {source: growth.py:rows, label: none}
goal: {minimize: latency, max_drop: 5}
search: {time: 3m}
