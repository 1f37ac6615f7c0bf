# Each dataset with its own preset, which the benchmark names.
title: Speed
