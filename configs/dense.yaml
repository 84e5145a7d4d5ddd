# More landmarks from larger images, for a fuller map to export.
version: 1
max_keypoints: 2500
network_pixels: 320000
tracking_pixels: 2100000
landmarks: 1500
window: 12
