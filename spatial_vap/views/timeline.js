// Draws the lanes that timeline.py describes, and turns the mouse and keys into `span` and `cursor`.
const [LEFT, RIGHT, TITLE, AXIS] = [46, 14, 32, 40]; // margins, in pixels
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

function symbol(pen, x, y, { shape, hollow }) {
  const tip = shape === "^" ? -6 : 6;
  pen.beginPath();
  for (const [dx, dy] of [[0, tip], [-5.5, -tip * 0.7], [5.5, -tip * 0.7]]) pen.lineTo(x + dx, y + dy);
  pen.closePath();
  hollow ? pen.stroke() : pen.fill();
}

function outline(pen, mark, x, y) {
  pen.beginPath();
  mark.x.forEach((time, i) => pen.lineTo(x(time), y(mark.high[i])));
  for (let i = mark.x.length - 1; i >= 0; i--) pen.lineTo(x(mark.x[i]), y(mark.low[i]));
}

const PAINT = {
  area: (pen, ...where) => (outline(pen, ...where), pen.fill()),
  line: (pen, ...where) => (outline(pen, ...where), pen.fill(), pen.stroke()),
  points: (pen, mark, x, y) => mark.x.forEach((time, i) => symbol(pen, x(time), y(mark.y[i]), mark)),
  image(pen, mark, x, y) {
    const pixels = new ImageData(mark.ink.byteLength / mark.rows, mark.rows);
    for (let i = 0; i < mark.ink.byteLength; i++) pixels.data[4 * i + 3] = mark.ink.getUint8(i);
    const sheet = new OffscreenCanvas(pixels.width, pixels.height).getContext("2d");
    sheet.putImageData(pixels, 0, 0);
    Object.assign(sheet, { globalCompositeOperation: "source-in", fillStyle: pen.fillStyle });
    sheet.fillRect(0, 0, pixels.width, pixels.height);
    const [start, stop, low, high] = mark.extent;
    pen.drawImage(sheet.canvas, x(start), y(high), x(stop) - x(start), y(low) - y(high));
  },
};

function drawLane(pen, lane, top, width, x, ink) {
  const [low, high] = lane.range;
  const y = (value) => top + (lane.height * (high - value)) / (high - low);
  const use = (colour) => (pen.fillStyle = pen.strokeStyle = colour ?? ink);
  use(ink);
  pen.textAlign = "right";
  for (const tick of lane.ticks) {
    pen.fillText(tick, LEFT - 6, y(tick));
    pen.fillRect(LEFT, y(tick), width - LEFT - RIGHT, 0.25);
  }
  pen.textAlign = "left";
  pen.fillText(lane.title, LEFT, top - 12);
  let key = LEFT + pen.measureText(lane.title).width + 24;
  for (const mark of lane.marks) {
    use(mark.colour);
    pen.save();
    pen.beginPath();
    pen.rect(LEFT, top, width - LEFT - RIGHT, lane.height);
    pen.clip();
    PAINT[mark.kind](pen, mark, x, y);
    pen.restore();
    if (!mark.label) continue;
    const thickness = mark.kind === "line" ? 1.5 : 9;
    mark.shape ? symbol(pen, key + 6, top - 12, mark) : pen.fillRect(key, top - 12 - thickness / 2, 12, thickness);
    use(ink);
    pen.fillText(mark.label, key + 17, top - 12);
    key += pen.measureText(mark.label).width + 31;
  }
}

function drawAxis(pen, top, width, x, [start, stop]) {
  const decade = 10 ** Math.floor(Math.log10((stop - start) / 10));
  const step = decade * [1, 2, 5, 10].find((factor) => (stop - start) / (factor * decade) <= 14);
  pen.textAlign = "center";
  for (let tick = Math.ceil(start / step); tick * step <= stop; tick++) {
    pen.fillRect(x(tick * step), top, 1, 5);
    pen.fillText(+(tick * step).toFixed(2), x(tick * step), top + 14);
  }
  pen.fillText("time (s)", (LEFT + width) / 2, top + 30);
}

function render({ model, el }) {
  el.innerHTML = `<button class="jupyter-widgets jupyter-button">Play</button>
    <small>Click or ← → moves the cursor · drag pans · wheel or + − zooms · double-click shows all · space plays</small>
    <canvas tabindex="0" data-lm-suppress-shortcuts style="display: block; width: 100%; outline: none"></canvas>`;
  el.style.color = "var(--jp-content-font-color1)";
  const [button, , canvas] = el.children;
  const set = (name, value) => (model.set(name, value), model.save_changes());
  const length = () => model.get("span")[1] - model.get("span")[0];
  const perSecond = () => (canvas.clientWidth - LEFT - RIGHT) / length();
  const x = (time) => LEFT + (time - model.get("span")[0]) * perSecond();
  const timeAt = (event) => model.get("span")[0] + (event.offsetX - LEFT) / perSecond();

  function draw() {
    const lanes = ["signals", "decisions", "attention"].flatMap((group) => model.get(group));
    const [width, height] = [canvas.clientWidth, lanes.reduce((sum, lane) => sum + TITLE + lane.height, AXIS)];
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const [pen, ink] = [canvas.getContext("2d"), getComputedStyle(el).color];
    const [start, scale] = [model.get("span")[0], perSecond()];
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "12px sans-serif", textBaseline: "middle", lineJoin: "round", lineWidth: 1.2 });
    let top = 0;
    for (const lane of lanes) {
      drawLane(pen, lane, top + TITLE, width, (time) => LEFT + (time - start) * scale, ink);
      top += TITLE + lane.height;
      pen.fillStyle = ink;
      const cursor = x(model.get("cursor"));
      if (cursor >= LEFT) pen.fillRect(cursor - 0.75, top - lane.height - 2, 1.5, lane.height + 4);
    }
    drawAxis(pen, top, width, x, model.get("span"));
    Object.assign(canvas.dataset, { span: model.get("span"), cursor: model.get("cursor") });
  }
  let frame;
  const redraw = () => (frame ??= requestAnimationFrame(() => ((frame = null), draw())));
  model.on("change", redraw);
  new ResizeObserver(redraw).observe(el);
  const theme = new MutationObserver(redraw);
  theme.observe(document.body, { attributes: true, childList: true });

  function show(start, seconds) {
    start = clamp(start, 0, model.get("seconds") - seconds);
    set("span", [start, start + seconds]);
  }
  function zoom(factor, about) {
    const seconds = clamp(length() * factor, 1, model.get("seconds"));
    show(about - ((about - model.get("span")[0]) * seconds) / length(), seconds);
  }
  function moveTo(time) {
    set("cursor", (time = clamp(time, 0, model.get("seconds"))));
    if (time < model.get("span")[0] || time > model.get("span")[1]) show(time - length() / 10, length());
  }

  // The kernel sends the sound a piece at a time, starting where it is asked to.
  const audio = new Audio();
  let [playing, pieceStart, followed] = [false, 0, 0];
  function play(on) {
    audio.pause();
    playing = on && model.get("cursor") < model.get("seconds") - 0.01;
    button.textContent = playing ? "Pause" : "Play";
    if (playing) model.send({ play: model.get("cursor") });
  }
  function follow() {
    if (audio.paused) return;
    if (model.get("cursor") !== followed) return play(true); // something else has moved the cursor
    moveTo(pieceStart + audio.currentTime);
    followed = model.get("cursor");
    requestAnimationFrame(follow);
  }
  model.on("msg:custom", ({ start }, [wav]) => {
    if (!playing) return;
    URL.revokeObjectURL(audio.src);
    audio.src = URL.createObjectURL(new Blob([wav], { type: "audio/wav" }));
    pieceStart = followed = start;
    audio.play().then(follow, () => play(false));
  });
  model.on("change:seconds", () => play(false));
  audio.onended = () => (moveTo(pieceStart + audio.duration), play(true));
  button.onclick = () => play(!playing);

  let grabbed;
  canvas.onpointerdown = (event) => (grabbed = { x: event.offsetX, time: timeAt(event), moved: false });
  canvas.onpointermove = (event) => {
    if (event.buttons !== 1 || !grabbed || !(grabbed.moved ||= Math.abs(event.offsetX - grabbed.x) > 3)) return;
    show(model.get("span")[0] + grabbed.time - timeAt(event), length());
  };
  canvas.onclick = (event) => grabbed.moved || moveTo(timeAt(event));
  canvas.ondblclick = () => show(0, model.get("seconds"));
  canvas.onwheel = (event) => {
    if (document.activeElement !== canvas) return; // until it is clicked, the wheel scrolls the notebook
    event.preventDefault();
    zoom(Math.exp(event.deltaY / 400), timeAt(event));
  };
  canvas.onkeydown = (event) => {
    const cursor = model.get("cursor");
    const action = {
      ArrowLeft: () => moveTo(cursor - 0.04),
      ArrowRight: () => moveTo(cursor + 0.04),
      "+": () => zoom(0.5, cursor),
      "-": () => zoom(2, cursor),
      " ": () => play(!playing),
    }[event.key];
    if (action) event.preventDefault(), event.stopPropagation(), action();
  };
  return () => (audio.pause(), theme.disconnect());
}

export default { render };
