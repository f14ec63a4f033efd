"""Tells whether a variant's answers differ from its baseline's. To follow a verdict, read these modules in order.

`questions`  chooses the short questions that a paired sweep asks between its blocks.
`sides`      reads what each side answered, and whether the two were meant to agree.
`pairs`      matches their answers by prompt.
`shift`      measures how far token probabilities, vectors or rankings moved.
`texts`      compares the answers' text, and picks the most changed ones to show.
`broken`     counts blanks, loops and invalid answers.
`verdict`    joins these findings into one decision.
`score`      gives the change in the score, paired by question.
`estimates`  holds their statistics, in which each question is one sample.
"""
