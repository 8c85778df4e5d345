# Image to image, as a task of your own, scored by PSNR. It trains on 16 × 16 patches, and ships for 90 × 160 frames.
task: denoise.py:Denoising
model: {source: denoise.py:Denoiser}
data: {source: denoise.py:load}
pretrain: {epochs: 6}
target: {shapes: [1, 1, 90, 160]}
goal: {minimize: latency, max_drop: 0.5}  # In dB.
train: {batch_size: 16}
search: {time: 2m}
