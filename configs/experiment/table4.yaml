# @package _global_
defaults:
  - override /model: sd15
  - override /dataset: drawbench
  - override /evaluator: xiqe

experiment:
  title: "Table 4: X-IQE against lam"
  sweeps:
    - ["schedule.lam=1.0,1.1,1.2"]
  guesses:
    - The paper names no sampler, guidance or seed. We use DDIM with 50 steps and guidance 7.5.
    - The published scores are MiniGPT-4's, which is evaluator=xiqe_minigpt4. Scores from different judges are not comparable.
  published:
    label: "published (by another judge, MiniGPT-4)"
    judge: xiqe_minigpt4  # Under this evaluator, the label does not apply.
    model: [sd15]
    dataset: [drawbench]
    items: 200
    rows:
      - {schedule.lam: 1.0, fidelity: 4.7, alignment: 3.6, aesthetics: 3.9, overall: 12.2}
      - {schedule.lam: 1.1, fidelity: 5.4, alignment: 4.5, aesthetics: 3.1, overall: 13.1}
      - {schedule.lam: 1.2, fidelity: 5.5, alignment: 4.6, aesthetics: 3.3, overall: 13.5}
