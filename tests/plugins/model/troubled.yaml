_target_: troubled.Troubled
fault: none
pause: 0.0
log: null
gate: null
