# Two replicas that serve this folder.
kind: compute
name: site
image: nginx:1.29
run: |
  echo "pid /tmp/nginx.pid; events {} http {
    client_body_temp_path /tmp; proxy_temp_path /tmp; fastcgi_temp_path /tmp; uwsgi_temp_path /tmp; scgi_temp_path /tmp;
    server { listen $PORT; root $PWD; autoindex on; }
  }" >/tmp/nginx.conf
  exec nginx -c /tmp/nginx.conf -g 'daemon off;'
service: {replicas: 2, health_check: /, auth: false}
