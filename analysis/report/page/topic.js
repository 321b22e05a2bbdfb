// Rendering one topic, as a list row and as a detail view.
let relevance = 0.6;

const renderFlags = (topic) =>
  [...new Set(topic.flags.map(({ kind }) => kind))].map((kind) => html("span", { class: `flag ${kind}` }, kind));

function renderTopicRow(topic, proportion = topic.share) {
  return html(
    "button",
    { class: "row", onclick: () => selectTopic(topic) },
    html("span", { class: "number" }, topic.label),
    html("span", { class: "name", dir: "auto" }, topic.name),
    renderFlags(topic),
    html("span", { class: "number" }, formatPercent(proportion)),
  );
}

function renderWordBars(topic) {
  const getScore = ([, probability, marginal]) => Math.log(probability) - (1 - relevance) * Math.log(marginal);
  const words = topic.words.toSorted((a, b) => getScore(b) - getScore(a)).slice(0, 15);
  const maxMarginal = Math.max(...words.map(([, , marginal]) => marginal));
  return words.map(([word, probability, marginal]) => {
    const topicFraction = Math.min((probability * topic.share) / marginal, 1);
    const title = `${formatPercent(probability)} of the topic; ${formatPercent(topicFraction)} of the word's occurrences`;
    const inner = html("div", { style: `width:${100 * topicFraction}%` });
    return [html("span", { dir: "auto" }, word), html("div", { class: "bar", title, style: `width:${(100 * marginal) / maxMarginal}%` }, inner)];
  });
}

function renderWordsPanel(topic) {
  const bars = html("div", { class: "words" }, renderWordBars(topic));
  const oninput = (event) => {
    relevance = Number(event.target.value);
    replaceContent(bars, renderWordBars(topic));
  };
  const slider = html("input", { id: "relevance", type: "range", min: 0, max: 1, step: 0.05, value: relevance, oninput });
  const legend = renderNote("A bar shows the word's frequency in the corpus; the coloured segment belongs to this topic.");
  return [html("label", { class: "slider" }, "distinctive", slider, "frequent"), bars, legend];
}

function renderExcerpt({ number, id, title, snippet }, detail, ...extraChildren) {
  const name = title || id;
  const heading = data.served ? html("button", { class: "link", onclick: () => showDocument(number) }, name) : html("b", {}, name);
  const caption = html("span", { class: "note" }, title ? ` ${id} · ${detail}` : ` ${detail}`);
  return html("div", { class: "excerpt" }, heading, caption, html("p", { dir: "auto" }, snippet), extraChildren);
}

function renderTopicView(topic) {
  const renderChips = (items) => items.map((item) => html("span", { class: "chip" }, item));
  const renderRows = (links) => links.toSorted((a, b) => b[1] - a[1]).map(([other, weight]) => renderTopicRow(other, weight));
  const coherence = topic.coherence === null ? "" : ` · coherence ${topic.coherence}`;
  return [
    html("h2", { dir: "auto" }, topic.name),
    renderNote(`Topic ${topic.label} · ${formatPercent(topic.share)} of the tokens${coherence}`),
    topic.flags.map(({ kind, why: reason }) => renderNote(html("span", { class: `flag ${kind}` }, kind), ` ${reason}`)),
    topic.sentences?.map((sentence) => html("blockquote", { dir: "auto" }, sentence)),
    renderSection("Words", topic.words.length && renderWordsPanel(topic)),
    Object.entries(topic.modalities).map(([name, items]) => renderSection(name, items.length && [html("div", { class: "chips" }, renderChips(items))])),
    renderSection("Over time", topic.trend && [renderTrendChart(topic, isNarrow() ? 300 : 620)]),
    renderSection("Part of", renderRows(topic.parents)),
    renderSection("Subtopics", renderRows(topic.children.map(([child]) => [child, child.share]))),
    renderSection("Typical documents", topic.documents?.map((entry) => renderExcerpt(entry, formatPercent(entry.share)))),
  ];
}
