image_width: 320
image_height: 240
camera_name: camera
camera_matrix:
  rows: 3
  cols: 3
  data: [230.39999999999998, 0.0, 159.5, 0.0, 230.39999999999998, 119.5, 0.0, 0.0,
    1.0]
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: [0.0, 0.0, 0.0, 0.0, 0.0]
rectification_matrix:
  rows: 3
  cols: 3
  data: [1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0]
projection_matrix:
  rows: 3
  cols: 4
  data: [230.39999999999998, 0.0, 159.5, 0.0, 0.0, 230.39999999999998, 119.5, 0.0,
    0.0, 0.0, 1.0, 0.0]
ultravo_format: 1
right_camera:
  image_width: 320
  image_height: 240
  camera_name: camera
  camera_matrix:
    rows: 3
    cols: 3
    data: [230.39999999999998, 0.0, 159.5, 0.0, 230.39999999999998, 119.5, 0.0, 0.0,
      1.0]
  distortion_model: plumb_bob
  distortion_coefficients:
    rows: 1
    cols: 5
    data: [0.0, 0.0, 0.0, 0.0, 0.0]
  rectification_matrix:
    rows: 3
    cols: 3
    data: [1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0]
  projection_matrix:
    rows: 3
    cols: 4
    data: [230.39999999999998, 0.0, 159.5, 0.0, 0.0, 230.39999999999998, 119.5, 0.0,
      0.0, 0.0, 1.0, 0.0]
right_from_left:
  rows: 4
  cols: 4
  data: [1.0, 0.0, 0.0, -0.2, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0,
    1.0]
