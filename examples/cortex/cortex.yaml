- name: converter
  kind: RealtimeAPI
  predictor:
    type: python
    path: predictor.py
    config:
      decimals: 1
  networking:
    endpoint: /weather/converter
