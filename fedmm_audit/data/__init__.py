"""Dataset preparation: loaders, features, splits and partitions."""
