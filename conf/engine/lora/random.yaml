# Seeded random adapters, named random-0, random-1 and so on. They show what adapters cost before you train any.
name: random
count: 4
rank: 16
seed: 0
target_modules: [q_proj, v_proj]  # also k_proj, o_proj, gate_proj, up_proj, down_proj
