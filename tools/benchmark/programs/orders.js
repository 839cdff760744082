// A JSON service with its own load generator, at a fixed request rate for one minute.
const { createHash } = require("node:crypto");
const http = require("node:http");

function buildOrders(count) {
  return Array.from({ length: count }, (_, id) => ({
    id,
    name: `item${(id * 7919) % 1009}`,
    price: (id * 31) % 97,
  }));
}

function renderOrders(orders) {
  const selected = orders.filter((order) => /1|7/.test(order.name));
  return JSON.stringify(selected.sort((a, b) => a.price - b.price));
}

function parseResponse(response) {
  let text = "";
  response.on("data", (chunk) => (text += chunk)).on("end", () => JSON.parse(text));
}

const server = http.createServer((request, response) => {
  const body = renderOrders(buildOrders(2000));
  response.setHeader("etag", createHash("sha1").update(body).digest("hex"));
  response.end(body);
});
server.listen(0, "127.0.0.1", () => {
  setInterval(() => http.get({ host: "127.0.0.1", port: server.address().port }, parseResponse), 5);
  setTimeout(() => process.exit(), 60_000);
});
