# Less work a frame, for a slow processor.
version: 1
max_keypoints: 500
network_pixels: 50000
tracking_pixels: 320000
landmarks: 320
window: 5
keypoints_on_demand: true
