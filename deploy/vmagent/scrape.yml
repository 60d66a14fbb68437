# For a node that cannot be scraped: vmagent scrapes the agent over loopback, and pushes.
# docs/monitoring.md has the command. vmagent fills in NODE_NAME from its environment.
global:
  scrape_interval: 15s

scrape_configs:
  - job_name: accelscope
    static_configs:
      - targets: ["127.0.0.1:10090"]
        labels:
          instance: "%{NODE_NAME}"  # else every node would be 127.0.0.1:10090
          via: vmagent  # lets AccelscopeAgentDown notice a node that stops pushing
