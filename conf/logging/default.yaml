level: INFO # the least that standard error shows: DEBUG, INFO, WARNING or ERROR
progress: true # a progress bar, or a line twice a minute where standard error is no terminal
entropy: false # give each generated token's entropy in the results, and log each request's mean
entropy_of: sampling # sampling: after penalties, masks and temperature; model: of the raw logits
profile: false # time each phase and kernel, and write profile.json
