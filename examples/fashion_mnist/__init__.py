"""A CNN on Fashion-MNIST, dissected on its convolutional and dense layers."""
