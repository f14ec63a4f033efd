# Constrained decoding: every answer must be a small JSON object. It needs an endpoint that takes messages.
# The choices keep the answer short, because Anthropic's API refuses maxLength.
json_schema:
  type: object
  properties:
    topic: {type: string, enum: [science, history, arts, technology, everyday life, other]}
    task: {type: string, enum: [answer a question, write a text, summarise a text, translate, calculate]}
    needs_sources: {type: boolean}
    confidence: {type: string, enum: [low, medium, high]}
  required: [topic, task, needs_sources, confidence]
  additionalProperties: false
