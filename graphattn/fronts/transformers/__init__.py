"""An implementation of transformers' attention and mask interfaces."""
