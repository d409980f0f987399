name: model  # The schedule that the model was trained on.
lam: 1.0
apply: table
t_min: 0
t_max: 999
eps_scale: 1.0
tsr_k: 1.0
