NR == 1 { slope = $1; offset = $2; next }
{ miss = $2 - slope * $1 - offset; sum += miss * miss }
END { printf "y = %.1fx + %.1f, mean squared error %.4f\n", slope, offset, sum / (NR - 1) }
