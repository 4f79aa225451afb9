defaults:
  - default
  - _self_

profile: true # time each phase and kernel, and write profile.json
