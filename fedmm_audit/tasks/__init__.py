"""What a model predicts: its loss, its utility metrics and its membership score."""
