// Draws each track of a rollout in its own panel. rollouts.py describes the data.
{
  const UNITS = [10, 10, 100];
  const SLOWDOWN = 4;
  const PAUSE_FRAMES = 10;
  const WALL_RADIUS = 2;
  const SERIES = new Map([["model", 0], ["truth", 2]]);
  const [type, scene, about, panels, play, time, clock, stored] =
    "type scene about panels play time clock rollouts".split(" ").map((id) => document.getElementById(id));
  const rollouts = JSON.parse(stored.textContent);
  let rollout, tracks, timer;

  function unpacked(moves) {
    let sums = [];
    return moves.map((move) => {
      sums = move.map((change, at) => change + (sums[at] ?? 0));
      return rollout.bodies.map((_, body) => UNITS.map((unit, axis) => sums[3 * body + axis] / unit));
    });
  }

  function add(parent, tag, properties) {
    return parent.appendChild(Object.assign(document.createElement(tag), properties));
  }

  function chooseType() {
    const kind = rollout?.kind;
    scene.replaceChildren();
    rollouts.forEach((one, at) => {
      if (one.type === type.value) scene.add(new Option(one.kind, at, false, one.kind === kind));
    });
    chooseScene();
  }

  function chooseScene() {
    rollout = rollouts[scene.value];
    const count = rollout.bodies.length;
    about.textContent = `${count} ${count === 1 ? "body" : "bodies"}, ${rollout.context} frames given and ` +
      `${rollout.tracks[0].moves.length - 1} predicted, type ${rollout.seen ? "seen" : "never seen"} in training`;
    panels.replaceChildren();
    tracks = rollout.tracks.map(({ name, error, moves }) => {
      const figure = add(panels, "figure", { className: `series-${SERIES.get(name) ?? 1}` });
      const caption = add(figure, "figcaption", { textContent: name });
      if (error !== null) add(caption, "span", { textContent: `error ${error.toFixed(1)} px` });
      const canvas = add(figure, "canvas", { role: "img", ariaLabel: `${name}: ${rollout.type}` });
      return { name, canvas, poses: unpacked(moves) };
    });
    time.max = Math.min(...tracks.map((track) => track.poses.length)) - 1;
    draw();
  }

  function draw() {
    const frame = time.valueAsNumber;
    clock.textContent = `frame ${frame}, ${(frame * rollout.timestep).toFixed(2)} s`;
    const truth = tracks.find((track) => track.name === "truth");
    for (const track of tracks) drawTrack(track, track === truth ? undefined : truth, frame);
  }

  function drawTrack({ canvas, poses }, truth, frame) {
    const [left, bottom, width, height] = rollout.view;
    canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
    canvas.height = Math.round((canvas.width * height) / width);
    const pen = canvas.getContext("2d");
    const scale = canvas.width / width;
    const pixel = devicePixelRatio / scale;
    pen.setTransform(scale, 0, 0, -scale, -left * scale, (bottom + height) * scale);
    pen.lineCap = pen.lineJoin = "round";
    const style = getComputedStyle(canvas);
    const use = (colour, lineWidth, alpha = 1) => {
      pen.fillStyle = pen.strokeStyle = style.getPropertyValue(colour);
      Object.assign(pen, { lineWidth, globalAlpha: alpha });
    };

    rollout.segments.forEach(([x1, y1, x2, y2], at) => {
      use("--wall", Math.max(2 * (rollout.segment_radii?.[at] ?? WALL_RADIUS), pixel));
      pen.stroke(line([[x1, y1], [x2, y2]]));
    });
    use("--wall", pixel);
    for (const [x, y, radius] of rollout.pegs) pen.fill(outline({ radius }, [x, y, 0]));
    use("--series", pixel, 0.3);
    rollout.bodies.forEach((_, at) => pen.stroke(line(poses.slice(0, frame + 1).map((all) => all[at]))));
    use("--s2", pixel);
    truth?.poses[frame].forEach((pose, at) => pen.stroke(outline(rollout.bodies[at], pose)));
    use("--ink", pixel, 0.75);
    for (const { body, other, anchor } of rollout.joints) {
      pen.stroke(line([poses[frame][body], anchor ?? poses[frame][other]]));
      if (anchor) pen.fill(outline({ radius: 2 * pixel }, [...anchor, 0]));
    }
    rollout.bodies.forEach((body, at) => {
      const shape = outline(body, poses[frame][at]);
      use("--series", pixel);
      pen.fill(shape);
      use("--inset", pixel / 2);
      pen.stroke(shape);
    });
  }

  function line(points) {
    const path = new Path2D();
    for (const [x, y] of points) path.lineTo(x, y);
    return path;
  }

  function outline({ radius, width, height }, [x, y, angle]) {
    const [upright, placed] = [new Path2D(), new Path2D()];
    if (radius === undefined) upright.rect(-width / 2, -height / 2, width, height);
    else upright.arc(0, 0, radius, 0, 2 * Math.PI);
    placed.addPath(upright, new DOMMatrix().translate(x, y).rotate((angle * 180) / Math.PI));
    return placed;
  }

  function setPlaying(playing) {
    clearInterval(timer);
    play.textContent = playing ? "Pause" : "Play";
    let tick = time.value === time.max ? -1 : time.valueAsNumber;
    const advance = () => {
      tick = (tick + 1) % (Number(time.max) + PAUSE_FRAMES);
      time.value = tick; // the slider stops at its end
      draw();
    };
    timer = playing ? setInterval(advance, 1000 * SLOWDOWN * rollout.timestep) : undefined;
  }

  for (const [seen, label] of [[true, "Seen in training"], [false, "Never seen"]]) {
    const names = new Set(rollouts.filter((one) => one.seen === seen).map((one) => one.type));
    if (names.size) add(type, "optgroup", { label }).append(...[...names].map((name) => new Option(name, name)));
  }
  type.addEventListener("change", chooseType);
  scene.addEventListener("change", chooseScene);
  play.addEventListener("click", () => setPlaying(timer === undefined));
  time.addEventListener("input", () => {
    setPlaying(false);
    draw();
  });
  rollout = rollouts.find((one) => one.opens);
  if (rollout) type.value = rollout.type;
  chooseType();
  time.value = time.max; // the end shows most at a glance, and in print
  draw();
  new ResizeObserver(draw).observe(document.querySelector("#player .controls"));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
}
