// DOM helpers. Text from documents is inserted only as text nodes, never as markup.
"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const getElement = (id) => document.getElementById(id);
const formatPercent = (fraction) => `${(100 * fraction).toFixed(!fraction ? 0 : fraction < 0.001 ? 2 : fraction < 0.1 ? 1 : 0)}%`;
const getColour = (index, alpha = 1) => `hsl(${(210 + index * 137.5) % 360} 62% 50% / ${alpha})`;

function populateElement(element, properties, children) {
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("on")) element[name] = value;
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

const html = (tag, properties = {}, ...children) => populateElement(document.createElement(tag), properties, children);
const svg = (tag, properties = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), properties, children);

function replaceContent(element, ...children) {
  element.replaceChildren();
  return populateElement(element, {}, children);
}

const renderSection = (title, items) => (items?.length ? [html("h3", {}, title), items] : []);
const renderNote = (...children) => html("p", { class: "note" }, children);
// Background topics are the largest, but the least informative, so they rank last.
const getProminence = (topic) => topic.share - topic.flags.some(({ kind }) => kind === "background");
const isNarrow = () => matchMedia("(max-width: 860px)").matches;

// Annotate each topic with its depth, its children and its root topic.
data.levels.forEach((level, depth) => {
  level.topicsById = new Map(level.topics.map((topic) => [topic.topic, topic]));
  for (const topic of level.topics) {
    const links = topic.parents.map(([topicId, weight]) => [data.levels[depth - 1].topicsById.get(topicId), weight]);
    Object.assign(topic, { depth, children: [], parents: links.filter(([parent]) => parent) });
    topic.root = topic.parents[0]?.[0].root ?? topic;
    topic.label = data.levels.length > 1 ? `${depth + 1}.${topic.topic}` : `${topic.topic}`;
    for (const [parent, weight] of topic.parents) parent.children.push([topic, weight]);
  }
});
