# Points near y = 3x + 2.
BEGIN { for (i = 0; i < n; i++) print i / n, 3 * i / n + 2 + (i % 2 - 0.5) / 10 }
