# Requests to a virtual assistant, labeled with 10 domains. data.label=intent selects the 150 intents.
name: clinc150
preparation_version: 1
shipped: true
label: domain
