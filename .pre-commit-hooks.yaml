- id: qconvert-migrate-check
  name: quantized models are in today's serialization versions
  description: Fails if qconvert migrate would change a file.
  entry: qconvert migrate --check
  language: python
  files: \.(pt|pth|ptl)$
  require_serial: true  # the command has a process pool of its own
