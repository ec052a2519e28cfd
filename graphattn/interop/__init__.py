"""Meeting other libraries: pretrained ViTs on our graphs, our models in timm and in ONNX."""
