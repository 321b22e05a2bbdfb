// Search and the document view, which need the server.
const leafLevel = data.levels.at(-1);
const latestRequests = {};
// The token stays in the URL, so that reloading works. A cookie would reach the host's other ports.
const accessToken = new URLSearchParams(location.search).get("token");
const authorization = accessToken ? { Authorization: `Bearer ${accessToken}` } : {};

// Render the response into `container`, unless a later request for it has started.
async function fetchAndRender(container, render, path, body) {
  const postOptions = body && { method: "POST", headers: { ...authorization, "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const request = (latestRequests[container.id] = fetch(path, postOptions ?? { headers: authorization }).then((response) => response.json()));
  const payload = await request.catch(() => ({ error: "The server did not respond, or the query is too long." }));
  if (latestRequests[container.id] === request) replaceContent(container, payload.error ? renderNote(payload.error) : render(payload));
}

function renderTopicChip(topicId, text, style = "") {
  const topic = leafLevel.topicsById.get(topicId);
  return html("button", { class: "chip", style, onclick: () => topic && selectTopic(topic) }, text);
}

function renderResults(results) {
  if (!results.length) return renderNote("No document matches.");
  return results.map((result) => {
    const chips = result.topics.map(({ topic, name, share }) => renderTopicChip(topic, `${name} ${formatPercent(share)}`));
    const element = renderExcerpt(result, `score ${result.score.toFixed(2)}`, html("div", { class: "chips" }, chips));
    element.className = "card excerpt";
    return html("li", {}, element);
  });
}

const runSearch = (parameters) => fetchAndRender(getElement("results"), renderResults, "api/search", { top: 20, ...parameters });

function renderDocument({ id, title, pieces: fragments, cut: isTruncated }) {
  const counts = new Map();
  for (const [, topic] of fragments) if (topic !== null) counts.set(topic, (counts.get(topic) ?? 0) + 1);
  const mainTopics = [...counts.keys()].sort((a, b) => counts.get(b) - counts.get(a)).slice(0, 6);
  const getName = (topic) => leafLevel.topicsById.get(topic)?.name ?? `topic ${topic}`;
  const getHighlightStyle = (topic) => `background:${getColour(mainTopics.indexOf(topic), 0.28)}`;
  const renderFragment = ([text, topic]) => (mainTopics.includes(topic) ? html("mark", { style: getHighlightStyle(topic), title: getName(topic) }, text) : text);
  return [
    html("h2", { dir: "auto" }, title || id),
    html("button", { class: "link", onclick: () => runSearch({ id }) }, "Find similar documents"),
    html("div", { class: "chips" }, mainTopics.map((topic) => renderTopicChip(topic, getName(topic), getHighlightStyle(topic)))),
    html("p", { dir: "auto" }, fragments.map(renderFragment)),
    isTruncated && renderNote("The document is truncated; only its beginning is shown."),
  ];
}

async function showDocument(documentIndex) {
  showTab("search");
  await fetchAndRender(getElement("document"), renderDocument, `api/documents/${documentIndex}`);
  getElement("document").hidden = false;
  getElement("document").scrollIntoView({ block: "nearest" });
}

getElement("search-form").onsubmit = (event) => {
  event.preventDefault();
  if (getElement("query").value.trim()) runSearch({ q: getElement("query").value });
};
getElement("query").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  getElement("search-form").requestSubmit();
};
