// The words of each turn at the microphone, as they are spoken.

import { ApiError, storedKey } from "../api.js";
import { el, fill } from "../dom.js";
import { traceButton } from "../pages/trace.js";
import { explain } from "./bench.js";
import { RATE, record } from "./microphone.js";

const TRANSCRIPTION = "conversation.item.input_audio_transcription";
const TURN_HAD_ENDED = "input_audio_buffer_commit_empty";
const MAX_UNSENT_BYTES = 2 ** 22; // half a minute

/** Ends after `stopped`, once the turns that were begun are answered; or at once when the page is `left`. */
export async function listen(transcription, output, { budgetMs, tenant, stopped, left }) {
  const socket = connect();
  const send = (type, fields) => socket.send(JSON.stringify({ type, ...fields }));
  const { promise: ended, resolve, reject } = Promise.withResolvers();
  const over = new AbortController();
  const status = el("p.muted", "Connecting…");
  const unanswered = new Map();
  let isSpeaking = false;

  function turnOf(id) {
    if (!unanswered.has(id)) {
      unanswered.set(id, el("div.heard", el("span.muted")));
      status.before(unanswered.get(id));
    }
    return unanswered.get(id);
  }

  function begin(id) {
    isSpeaking = true;
    turnOf(id);
    if (stopped.aborted) send("input_audio_buffer.commit");
  }

  function settle(id, answer) {
    fill(turnOf(id), answer, traceButton("Trace", id, tenant));
    unanswered.delete(id);
    if (stopped.aborted && !unanswered.size) resolve();
  }

  function append(audio) {
    status.textContent = "Listening. A pause ends a turn.";
    if (socket.bufferedAmount > MAX_UNSENT_BYTES) reject(new ApiError("the server does not take the audio in time"));
    else send("input_audio_buffer.append", { audio });
  }

  function follow({ type, item_id: id, delta, transcript, error }) {
    if (type === "session.updated") record(append, AbortSignal.any([stopped, over.signal])).catch(reject);
    else if (type === "input_audio_buffer.speech_started") begin(id);
    else if (type === "input_audio_buffer.committed") isSpeaking = false;
    else if (type === `${TRANSCRIPTION}.delta`) turnOf(id).firstChild.append(delta);
    else if (type === `${TRANSCRIPTION}.completed`) settle(id, el("span", transcript || "No words were heard."));
    else if (type === `${TRANSCRIPTION}.failed`) settle(id, explain(new ApiError(error.message, error)));
    else if (type === "error" && error.code !== TURN_HAD_ENDED) reject(new ApiError(error.message, error));
  }

  // The model and the budget go in an event, since a browser does not tell a page why a handshake was refused.
  const input = { format: { type: "audio/pcm", rate: RATE }, transcription };
  const session = { type: "transcription", budget_ms: budgetMs, audio: { input } };
  socket.onopen = () => send("session.update", { session });
  socket.onmessage = ({ data }) => follow(JSON.parse(data));
  socket.onclose = () => reject(new ApiError("the connection to the server was refused or has broken off"));
  stopped.addEventListener("abort", () => {
    status.textContent = "Finishing…";
    if (isSpeaking) send("input_audio_buffer.commit");
    if (!unanswered.size) resolve();
  });
  left.addEventListener("abort", () => resolve(), { signal: over.signal });
  fill(output, status);
  try {
    await ended;
  } finally {
    over.abort();
    socket.close();
    status.remove();
  }
}

function connect() {
  const address = `${location.origin.replace("http", "ws")}/v1/realtime`;
  try {
    return new WebSocket(address, ["realtime", `openai-insecure-api-key.${storedKey()}`]);
  } catch { // the browser's own words would show the key
    throw new ApiError("a browser cannot send this key over a WebSocket; use one with no spaces, / or =");
  }
}
