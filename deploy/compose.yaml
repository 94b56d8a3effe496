# A coordinator with its dashboard, and two CPU agents, over TLS. docs/deploy.md has the commands
# and the variables.
#
# podman-compose 1.0 must be able to run it. So each variable has a default that is not empty, no
# service has `network_mode`, and a service that starts too early is started again.
name: grouphead

x-container: &container
  image: grouphead:cpu
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # The one driver that both Docker and podman have, and can keep to a size.
  logging:
    driver: json-file
    options: {max-size: 20m}

x-connection: &connection
  GROUPHEAD_ADDRESS: coordinator:7420
  GROUPHEAD_TLS_CA: /var/lib/grouphead/trust/ca.pem

# A job names its data by path, so the folder has the same one inside as on the host.
x-data: &data
  type: bind
  source: ${GROUPHEAD_DATA:-../configs}
  target: ${GROUPHEAD_DATA:-/data}
  read_only: true
  bind:
    create_host_path: false

x-agent: &agent
  <<: *container
  command: agent --work /var/lib/grouphead/work --cpu-workers ${GROUPHEAD_CPU_WORKERS:-1}
  environment:
    <<: *connection
    GROUPHEAD_TOKEN_FILE: /var/lib/grouphead/enrolment/agent.token
    # Each of the two sees all the machine's cores, and would start a thread on every one.
    GROUPHEAD_CPU_SHARE: ${GROUPHEAD_CPU_SHARE:-1/2}
  # Docker's 64 MB breaks or slows NCCL.
  shm_size: 1gb
  restart: unless-stopped
  # Its jobs have 120 s to checkpoint, and their files must then be sent.
  stop_grace_period: 5m
  depends_on:
    coordinator: {condition: service_healthy}
  healthcheck:
    # The agent touches this file every second while it is attached.
    test: find /var/lib/grouphead/work/attached -newermt '-15 seconds' | grep -q .
    interval: 5s
    timeout: 10s
    start_period: 60s

services:
  certificate:
    <<: *container
    # All else waits for this service, so it alone builds the image.
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cpu
      args:
        PACKAGES: "${GROUPHEAD_PACKAGES:- }"
    entrypoint: [make-secrets]
    command:
      - /var/lib/grouphead/key/key.pem
      - /var/lib/grouphead/trust/ca.pem
      - DNS:coordinator,DNS:localhost,IP:127.0.0.1,${GROUPHEAD_TLS_NAMES:-IP:::1}
      - /var/lib/grouphead/enrolment/agent.token
    volumes:
      - key:/var/lib/grouphead/key
      - trust:/var/lib/grouphead/trust
      - enrolment:/var/lib/grouphead/enrolment

  coordinator:
    <<: *container
    command:
      - serve
      - --no-agent
      - --listen=0.0.0.0:7420
      - --web=0.0.0.0:7421
      - --web-name=${GROUPHEAD_WEB_NAME:-localhost}
      - --state=/var/lib/grouphead/state
      - --tls-cert=/var/lib/grouphead/trust/ca.pem
      - --tls-key=/var/lib/grouphead/key/key.pem
      - --agent-token-file=/var/lib/grouphead/enrolment/agent.token
    environment: *connection
    ports:
      - ${GROUPHEAD_PUBLISH:-127.0.0.1:7420}:7420
      - ${GROUPHEAD_PUBLISH_WEB:-127.0.0.1:7421}:7421
    volumes:
      - state:/var/lib/grouphead/state
      - key:/var/lib/grouphead/key:ro
      - trust:/var/lib/grouphead/trust:ro
      - enrolment:/var/lib/grouphead/enrolment:ro
    restart: unless-stopped
    depends_on:
      certificate: {condition: service_completed_successfully}
    healthcheck:
      test: test -s /var/lib/grouphead/state/admin.token && check-coordinator
      interval: 5s
      timeout: 10s
      start_period: 60s

  # Agents run users' code, so they see neither the coordinator's state nor its key.
  agent-1:
    <<: *agent
    hostname: agent-1
    volumes:
      - work-1:/var/lib/grouphead/work
      - trust:/var/lib/grouphead/trust:ro
      - enrolment:/var/lib/grouphead/enrolment:ro
      - *data

  agent-2:
    <<: *agent
    hostname: agent-2
    volumes:
      - work-2:/var/lib/grouphead/work
      - trust:/var/lib/grouphead/trust:ro
      - enrolment:/var/lib/grouphead/enrolment:ro
      - *data

  # The command line, as the admin: docker compose run --rm client devices
  client:
    <<: *container
    profiles: [client]
    environment:
      <<: *connection
      GROUPHEAD_TOKEN_FILE: /var/lib/grouphead/state/admin.token
    working_dir: ${GROUPHEAD_DATA:-/data}
    volumes:
      - state:/var/lib/grouphead/state:ro
      - trust:/var/lib/grouphead/trust:ro
      - *data

volumes:
  state:
  key:
  trust:
  enrolment:
  work-1:
  work-2:
