"""A pretrained ResNet-50, dissected by the masks of photographs."""
