model: {source: "model.py:Net", weights: weights.safetensors}
data: {source: "model.py:load"}
