""".tflite files, for LiteRT."""
