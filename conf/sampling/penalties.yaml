# All three penalties at once.
frequency_penalty: 0.5
presence_penalty: 0.5
repetition_penalty: 1.1
