"""Caffe, Darknet, Keras, MXNet and ONNX files, sized from their graphs. Each format has a folder."""
