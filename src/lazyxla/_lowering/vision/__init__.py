"""The lowerings of torchvision's ops, each with its padding rule. They are loaded when torchvision is."""
