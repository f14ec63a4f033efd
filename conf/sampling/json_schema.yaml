# Constrained decoding: every answer must be a small JSON object. It needs an endpoint that takes messages.
json_schema:
  type: object
  properties:
    topic: {type: string, maxLength: 24}
    answer: {type: string, maxLength: 80}
    confidence: {type: string, enum: [low, medium, high]}
  required: [topic, answer, confidence]
  additionalProperties: false
