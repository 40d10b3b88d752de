site_name: upslope
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false # It would be fetched from another site.
  navigation_depth: 2
extra_css: [site.css]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Start: [getting-started.md, tutorial.md, from-sb3.md]
  - How to:
      - environments.md
      - check.md
      - tune.md
      - tensorboard.md
      - report.md
      - record.md
      - export.md
      - pixels.md
      - learner.md
      - scaling.md
      - ray.md
  - Agents:
      - agents.md
      - normalization.md
      - on-policy.md
      - ppo.md
      - trpo.md
      - a2c.md
      - impala.md
      - a3c.md
      - off-policy.md
      - replay.md
      - dqn.md
      - pqn.md
      - ddpg.md
      - td3.md
      - sac.md
      - dice.md
      - options.md
      - option-critic.md
      - eigenoption-critic.md
      - gridworlds.md
  - Parts that compose: [rules.md, auxiliary.md, pruning.md, support.md]
  - Reference: [command-line.md, api.md, runs.md, scores.md, benchmarks.md, architecture.md]
