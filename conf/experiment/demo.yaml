# @package _global_
# The defaults: a tiny model learns Python from the standard library, in minutes on a laptop.
