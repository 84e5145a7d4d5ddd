# No loop closing and no adjustment at the end.
version: 1
loops: false
final_adjustment: false
