"""Pure functions of arrays. The only package that scores attacks against ground truth."""
