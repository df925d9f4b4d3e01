// Sends the camera's frames to gazekit, and shows the state that comes back. It knows nothing of gaze.

const MAX_FRAMES_IN_FLIGHT = 2; // One is encoded while another is processed. The rest are dropped.
const JPEG_QUALITY = 0.92;
const PROBLEM_DELAY_MS = 600; // A blink deserves no message.
const CAMERA_ERRORS = {
  NotAllowedError: "The camera's permission was refused. Allow it in the address bar, and reload the page.",
  NotFoundError: "No camera was found. Connect one, and reload the page.",
  NotReadableError: "The camera cannot be started. Close other programs that use it, and reload the page.",
};

const $ = (id) => document.getElementById(id);
const canvas = document.createElement("canvas");
const socket = new WebSocket(`ws://${location.host}${location.pathname}socket`);
const replies = []; // The times and delays of the last second's frames.
let inFlight = 0;
let dot = { id: null, drawnMs: Infinity };
let lastGoodMs = 0;
let ended = false;

const nowS = (ms = performance.now()) => (performance.timeOrigin + ms) / 1000;
const isFullScreen = () => Boolean(document.fullscreenElement) && !document.hidden;

function setText(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
}

function place(element, [x, y]) {
  element.style.left = `${100 * x}%`;
  element.style.top = `${100 * y}%`;
}

function end(message, failed = true) {
  if (ended) return;
  ended = true;
  setText("message", message);
  document.body.className = failed ? "ended failed" : "ended";
  $("video").srcObject?.getTracks().forEach((track) => track.stop());
  if (document.fullscreenElement) document.exitFullscreen();
}

async function startCamera() {
  setText("advice", "Waiting for the camera. Allow it if the browser asks.");
  try {
    const size = { width: { ideal: 1280, max: 3840 }, height: { ideal: 720, max: 2160 } };
    const stream = await navigator.mediaDevices.getUserMedia({ video: size });
    stream.getVideoTracks()[0].onended = () => end("The camera has stopped. Connect it, and reload the page.");
    $("video").srcObject = stream;
    if (ended) return stream.getTracks().forEach((track) => track.stop());
    await $("video").play();
    $("form").hidden = false;
    $("video").requestVideoFrameCallback(sendFrame);
  } catch (error) {
    end(CAMERA_ERRORS[error.name] ?? `The camera cannot be used: ${error.message}`);
  }
}

function sendFrame(ms, { width, height, captureTime = ms }) {
  if (ended) return;
  $("video").requestVideoFrameCallback(sendFrame);
  if (inFlight >= MAX_FRAMES_IN_FLIGHT) return;
  if (canvas.width !== width || canvas.height !== height) {
    Object.assign(canvas, { width, height });
    $("overlay").setAttribute("viewBox", `0 0 ${width} ${height}`);
  }
  canvas.getContext("2d", { alpha: false }).drawImage($("video"), 0, 0, width, height);
  const screenPx = [innerWidth, innerHeight].map((side) => Math.round(side * devicePixelRatio));
  inFlight += 1;
  socket.send(JSON.stringify({
    jpeg: canvas.toDataURL("image/jpeg", JPEG_QUALITY),
    time_s: nowS(captureTime),
    screen_px: isFullScreen() ? screenPx : null,
    dot: dot.id,
    dot_age_s: Math.max(captureTime - dot.drawnMs, 0) / 1000,
  }));
}

function showDot(next) {
  $("stage").hidden = !next;
  if ((next?.id ?? null) === dot.id) return;
  const shown = (dot = { id: next?.id ?? null, drawnMs: Infinity });
  if (!next) return;
  place($("dot"), next.at);
  $("dot").animate({ width: ["7vmin", "2.4vmin"], height: ["7vmin", "2.4vmin"] }, 450);
  requestAnimationFrame((ms) => (shown.drawnMs = ms));
}

function shape(name, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  return element;
}

function showFrame(state) {
  const ms = performance.now();
  $("overlay").replaceChildren(...state.faces.flatMap(({ box: [x, y, right, bottom], arrows, radius }) => [
    shape("rect", { x, y, width: right - x, height: bottom - y }),
    ...arrows.flatMap(([[x1, y1], [x2, y2]]) => [
      shape("line", { x1, y1, x2, y2 }),
      shape("circle", { cx: x2, cy: y2, r: radius }),
    ]),
  ]));
  if (!state.problem) lastGoodMs = ms;
  const isBlink = state.problem && ms - lastGoodMs < PROBLEM_DELAY_MS;
  if (!isBlink) {
    setText("problem", state.problem);
    setText("advice", state.advice || "You are sitting well.");
    setText("reading", state.reading ?? "");
    $("advice").className = state.advice ? "warning" : "";
  }
  $("cursor").hidden = !state.cursor;
  $("fullscreen").hidden = !state.has_cursor || isFullScreen();
  if (state.cursor) {
    place($("cursor"), state.cursor.at);
    $("cursor").style.width = `${200 * state.cursor.radius}%`;
  }
  replies.push({ ms, delayMs: 1000 * (nowS() - state.time_s) });
  while (replies[0].ms <= ms - 1000) replies.shift();
  const delayMs = replies.reduce((sum, reply) => sum + reply.delayMs, 0) / replies.length;
  setText("rate", `${replies.length} frames/s, ${Math.round(delayMs)} ms`);
}

socket.onmessage = ({ data }) => {
  const state = JSON.parse(data);
  if (state.failure || state.refused) return end(`gazekit has stopped. ${state.failure ?? state.refused}`);
  if (ended) return;
  for (const id of ["title", "introduction", "instruction", "button", "message"]) setText(id, state[id]);
  showDot(state.dot);
  if (state.finished) return end(state.message, false);
  if ("faces" in state) {
    inFlight -= 1;
    showFrame(state);
  } else if ("setup" in state) {
    $("setup").hidden = $("setup").disabled = !state.setup;
    $("diagonal").value = state.setup?.diagonal_in ?? "";
    $("side").value = state.setup?.camera_side ?? "top";
    startCamera();
  }
};

socket.onclose = ({ reason }) =>
  end(reason || "gazekit has stopped. Run its command again to go on. Recorded dots are saved.");

async function enterFullScreen() {
  try {
    await document.documentElement.requestFullscreen();
    return true;
  } catch (error) {
    end(`The browser refuses full screen, which the dots need: ${error.message}`);
    return false;
  }
}

$("fullscreen").onclick = enterFullScreen;
$("form").onsubmit = async (event) => {
  event.preventDefault();
  const wasFullScreen = isFullScreen();
  if (!(await enterFullScreen())) return;
  // The window takes a moment to grow, and the first dot must not move with it.
  await new Promise((resolve) => setTimeout(resolve, wasFullScreen ? 0 : 800));
  socket.send(JSON.stringify({ diagonal_in: $("diagonal").valueAsNumber || null, camera_side: $("side").value }));
};
