// The views and their navigation. Each is built when it is first shown.
let [currentLevel, selectedTopic] = [null, null];

function updateTopicList() {
  const [order, query] = [getElement("order").value, getElement("filter").value.trim().toLowerCase()];
  const getTexts = (topic) => [topic.name, ...topic.words.map(([word]) => word), ...Object.values(topic.modalities).flat()];
  const isMatch = (topic) => topic.label === query || getTexts(topic).some((text) => text.toLowerCase().includes(query));
  const getSortKey = { topic: (topic) => -topic.topic, coherence: (topic) => topic.coherence ?? -2 }[order] ?? getProminence;
  const matches = new Set(currentLevel.topics.filter((topic) => isMatch(topic) && (order !== "flags" || topic.flags.length)));
  for (const topic of currentLevel.topics) topic.circle.classList.toggle("dimmed", !matches.has(topic));
  const sorted = [...matches].sort((a, b) => getSortKey(b) - getSortKey(a));
  replaceContent(getElement("list"), sorted.map((topic) => html("li", {}, (topic.row ??= renderTopicRow(topic)))));
  const truncationNote = currentLevel.count > currentLevel.topics.length ? `, the largest of ${currentLevel.count}` : "";
  replaceContent(getElement("count"), `${matches.size} of ${currentLevel.topics.length} topics${truncationNote}. Similar topics are close together; flagged topics are grey.`);
}

function showLevel(depth) {
  currentLevel = data.levels[depth];
  getElement("level").value = depth;
  replaceContent(getElement("map"), renderTopicMap(currentLevel.topics, selectTopic));
  updateTopicList();
}

function showTopic(topic) {
  if (currentLevel !== data.levels[topic.depth]) showLevel(topic.depth);
  for (const changed of [selectedTopic, topic]) {
    for (const element of [changed?.row, changed?.circle]) element?.classList.toggle("selected", changed === topic);
  }
  selectedTopic = topic;
  replaceContent(getElement("topic"), renderTopicView(topic));
}

function selectTopic(topic) {
  showTab("topics");
  showTopic(topic);
  const { top } = getElement("topic").getBoundingClientRect();
  if (top < 0 || isNarrow()) getElement("topic").scrollIntoView();
}

const getDefaultTopic = (level) => level.topics.toSorted((a, b) => !b.flags.length - !a.flags.length || b.share - a.share)[0];

function renderBranch(topic) {
  if (!topic.children.length) return renderTopicRow(topic);
  const children = html("div", { class: "branch" });
  const ontoggle = () => replaceContent(children, topic.children.map(([child]) => child).sort((a, b) => b.share - a.share).map(renderBranch));
  const open = topic.depth === 0 && data.levels[1].topics.length <= 300 ? { open: "" } : {};
  return html("details", { ontoggle, ...open }, html("summary", {}, renderTopicRow(topic)), children);
}

function renderTrendsView() {
  const getIncrease = ({ trend }) => trend.reduce((sum, proportion, k) => sum + proportion * Math.sign(k - (trend.length - 1) / 2), 0);
  const sorted = leafLevel.topics.toSorted((a, b) => getIncrease(b) - getIncrease(a));
  const renderCharts = (topics) => html("div", { class: "charts" }, topics.map((topic) => html("figure", { class: "card" }, renderTopicRow(topic), renderTrendChart(topic, 300))));
  const [rising, falling] = [sorted.filter((topic) => getIncrease(topic) >= 0), sorted.filter((topic) => getIncrease(topic) < 0).reverse()];
  return [html("h3", {}, "Rising most"), renderCharts(rising.slice(0, 12)), html("h3", {}, "Falling most"), renderCharts(falling.slice(0, 12))];
}

function renderTrainingView() {
  const formatters = { formatX: (pass) => `pass ${+pass.toFixed(2)}`, formatY: (value) => `${+value.toPrecision(3)}` };
  const charts = Object.entries(data.curves).map(([name, points]) => html("figure", { class: "card" }, name.replace("_", " "), renderLineChart(points, formatters)));
  return [renderSection("Training curves", charts.length && [html("div", { class: "charts" }, charts)]), renderSection("Ranks", data.timeline.length && [renderTimeline()])];
}

const tabs = [
  { id: "topics", name: "Topics", isAvailable: true },
  { id: "search", name: "Search", isAvailable: data.served },
  { id: "hierarchy", name: "Hierarchy", isAvailable: data.levels.length > 1, render: () => data.levels[0].topics.map(renderBranch) },
  { id: "trends", name: "Trends", isAvailable: leafLevel.periods.length, render: renderTrendsView },
  { id: "training", name: "Training", isAvailable: data.timeline.length || Object.keys(data.curves).length, render: renderTrainingView },
].filter((tab) => tab.isAvailable);

function showTab(id) {
  for (const tab of tabs) {
    getElement(tab.id).hidden = tab.id !== id;
    tab.button.setAttribute("aria-current", tab.id === id);
    if (tab.id === id && tab.render && !getElement(id).firstChild) replaceContent(getElement(id), tab.render());
  }
}

replaceContent(getElement("tabs"), tabs.map((tab) => (tab.button = html("button", { onclick: () => showTab(tab.id) }, tab.name))));
replaceContent(getElement("level"), data.levels.map((level, depth) => html("option", { value: depth }, `Level ${depth + 1}`)));
getElement("level").hidden = data.levels.length === 1;
getElement("level").onchange = () => showTopic(getDefaultTopic(data.levels[getElement("level").value]));
getElement("filter").oninput = getElement("order").onchange = updateTopicList;
showTab("topics");
showTopic(getDefaultTopic(leafLevel));
