image_width: 320
image_height: 240
camera_name: camera
camera_matrix:
  rows: 3
  cols: 3
  data: [230.62556817742572, 0.0, 159.98340827355122, 0.0, 230.62556817742572, 119.71629503781284,
    0.0, 0.0, 1.0]
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: [-0.08024646460897945, -4.7641001808996746e-05, 0.0, 0.0, 0.0]
rectification_matrix:
  rows: 3
  cols: 3
  data: [1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0]
projection_matrix:
  rows: 3
  cols: 4
  data: [230.62556817742572, 0.0, 159.98340827355122, 0.0, 0.0, 230.62556817742572,
    119.71629503781284, 0.0, 0.0, 0.0, 1.0, 0.0]
ultravo_format: 1
