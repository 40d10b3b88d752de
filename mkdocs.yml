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
  - Start: [getting-started.md, tutorial.md, logs.md, from-sb3.md]
  - Guides:
      - environments.md
      - simulators.md
      - networks.md
      - normalization.md
      - replay.md
      - sets.md
      - goals.md
      - constraints.md
      - multi-agent.md
      - baselines.md
      - data.md
      - curiosity.md
      - tune.md
      - logging.md
      - export.md
      - learner.md
      - scaling.md
  - Agents: [agents.md, ppo.md, trpo.md, a2c.md, dqn.md, td3.md, sac.md, crossq.md, offline.md, dice.md, options.md]
  - Extending: [custom-agents.md, rules.md, auxiliary.md, pruning.md]
  - Reference:
      - command-line.md
      - api.md
      - runs.md
      - support.md
      - benchmarks.md
      - glossary.md
      - architecture.md
