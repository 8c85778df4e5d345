# A team's own loaders, collate function, training function and evaluation function, unchanged.
task: adapter.py:Ours
model: {source: team.py:Tagger}
data: {source: team.py:loaders}
pretrain: {epochs: 6}
goal: {minimize: params, max_drop: 2}
search: {time: 2m}
