// Line charts, the topic map and the per-rank timeline.
function renderLineChart(points, { formatX, formatY, fromZero = false, width = 300, height = 110 }) {
  const [left, bottom] = [46, height - 18];
  const [xs, ys] = [points.map(([x]) => x), points.map(([, y]) => y)];
  const [minY, maxY] = [fromZero ? 0 : Math.min(...ys), Math.max(...ys)];
  const scaleX = (value) => left + ((value - xs[0]) / (xs.at(-1) - xs[0] || 1)) * (width - left - 4);
  const scaleY = (value) => bottom - ((value - minY) / (maxY - minY || 1)) * (bottom - 8);
  const createLabel = (px, py, anchor, label) => svg("text", { x: px, y: py, "text-anchor": anchor }, label);
  const hoverLabel = createLabel((left + width) / 2, height - 3, "middle", "");
  const onpointermove = (event) => {
    const box = chart.getBoundingClientRect();
    const getDistance = ([px]) => Math.abs(scaleX(px) - ((event.clientX - box.left) / box.width) * width);
    const [px, py] = points.reduce((a, b) => (getDistance(a) <= getDistance(b) ? a : b));
    hoverLabel.textContent = `${formatX(px)}: ${formatY(py)}`;
  };
  const chart = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", onpointermove, onpointerleave: () => replaceContent(hoverLabel) },
    svg("line", { class: "axis", x1: left, x2: width, y1: bottom, y2: bottom }),
    svg("polyline", { class: "curve", points: points.map(([px, py]) => `${scaleX(px)},${scaleY(py)}`).join(" ") }),
    [createLabel(left - 5, 12, "end", formatY(maxY)), createLabel(left - 5, bottom, "end", formatY(minY))],
    [createLabel(left, height - 3, "start", formatX(xs[0])), createLabel(width, height - 3, "end", formatX(xs.at(-1))), hoverLabel],
  );
  return chart;
}

function renderTrendChart(topic, width) {
  const { periods } = data.levels[topic.depth];
  const names = new Map(periods.map((period) => [Date.parse(period), period]));
  const points = periods.map((period, k) => [Date.parse(period), topic.trend[k]]);
  return renderLineChart(points, { formatX: (time) => names.get(time), formatY: formatPercent, fromZero: true, width });
}

function renderTopicMap(topics, onSelect) {
  const [width, height, margin] = [isNarrow() ? 350 : 560, isNarrow() ? 320 : 380, 24];
  const sortedTopics = topics.toSorted((a, b) => getProminence(b) - getProminence(a));
  const [labels, labelBoxes] = [[], []];
  const circles = sortedTopics.map((topic) => {
    const [cx, cy] = topic.place.map((coordinate, axis) => margin + coordinate * ([width, height][axis] - 2 * margin));
    const word = topic.name.split(",")[0].slice(0, 18);
    const halfWidth = 4 + [...word].reduce((sum, character) => sum + (character > "\u2e80" ? 5.5 : 3.1), 0);
    if (labelBoxes.length < 40 && labelBoxes.every(([x, y, otherHalfWidth]) => Math.abs(x - cx) > halfWidth + otherHalfWidth || Math.abs(y - cy) > 16)) {
      labelBoxes.push([cx, cy, halfWidth]);
      labels.push(svg("text", { x: Math.min(Math.max(cx, halfWidth), width - halfWidth), y: cy + 4 }, word));
    }
    const r = Math.min(Math.max((width / 5.3) * Math.sqrt(topic.share), 2.5), 34);
    const colour = topic.flags.length ? "#8b9097" : getColour(data.levels.length > 1 ? topic.root.topic : 0);
    const title = svg("title", {}, `${topic.label} ${topic.name}`);
    return (topic.circle = svg("circle", { cx, cy, r, fill: colour, onclick: () => onSelect(topic) }, title));
  });
  const description = "Topics with similar words lie close together";
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": description }, circles, labels);
}

function renderTimeline() {
  const colours = ["#3b7dd8", "#e0a030", "#3aa17e", "#9568c9", "#d65c5c"];
  const sumValues = (values) => values.reduce((a, b) => a + b, 0);
  const maxSeconds = Math.max(...data.timeline.map((lane) => sumValues(lane.bars.flat()))) || 1;
  const lanes = data.timeline.map(({ name, bars }) => {
    const paths = colours.map(() => "");
    let x = 0;
    for (const bar of bars) {
      let y = 1;
      bar.forEach((seconds, k) => {
        const fraction = seconds / (sumValues(bar) || 1);
        paths[k] += `M${x},${y}h${sumValues(bar)}v${-fraction}h${-sumValues(bar)}z`;
        y -= fraction;
      });
      x += sumValues(bar);
    }
    const attributes = { viewBox: `0 0 ${maxSeconds} 1`, preserveAspectRatio: "none", height: 20 };
    return [html("span", {}, name), svg("svg", attributes, paths.map((d, k) => svg("path", { d, fill: colours[k] })))];
  });
  const createLegendEntry = (name, k) => html("span", { class: "chip", style: `background:${colours[k]}55` }, name);
  return html(
    "figure",
    { class: "card" },
    html("div", { class: "lanes" }, lanes),
    renderNote(`${maxSeconds.toFixed(1)} seconds from left to right. Heights are each activity's fraction of the time.`),
    html("div", { class: "chips" }, data.activities.map(createLegendEntry)),
  );
}
