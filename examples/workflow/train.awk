# Least squares.
{ x += $1; y += $2; xx += $1 * $1; xy += $1 * $2 }
END { slope = (NR * xy - x * y) / (NR * xx - x * x); print slope, (y - slope * x) / NR }
