// Starts the console: the sign-in form or the shell, as the key comes and goes.

import { forgetKey, server, storedKey, whoAmI } from "./api.js";
import { el, fill } from "./dom.js";
import { failure } from "./parts/notices.js";
import { applyTheme } from "./parts/theme_choice.js";
import { shell } from "./shell.js";
import { signIn } from "./sign_in.js";

// Also pages that load nothing must learn that the key was revoked, or that the server has gone or come back.
const HEARTBEAT_MS = 3000;

let session = new AbortController();

function show(build) {
  session.abort();
  session = new AbortController();
  fill(document.body, build(session.signal));
  document.querySelector("[autofocus]")?.focus();
}

function leave(reason) {
  forgetKey();
  document.title = "Sign in · Substrate";
  show(() => signIn(reason, enter));
}

function enter(me) {
  show((signal) => shell(me, () => leave(), signal));
  const { signal } = session;
  const beat = async () => {
    const now = document.hidden || signal.aborted ? me : await whoAmI().catch(() => me);
    if (signal.aborted) return;
    if (now.role === me.role) setTimeout(beat, HEARTBEAT_MS);
    else enter(now);
  };
  setTimeout(beat, HEARTBEAT_MS);
}

/** After a reload. Only the server's refusal signs the key out. */
async function resume() {
  try {
    enter(await whoAmI());
  } catch (error) {
    if (!storedKey()) return;
    const signOut = el("button.small", { onclick: () => leave() }, "Sign out");
    show(() => el("main.sign-in", failure(error, "You are still signed in", el("p", "Trying again…"), signOut)));
    const { signal } = session;
    setTimeout(() => signal.aborted || resume(), HEARTBEAT_MS);
  }
}

applyTheme();
server.addEventListener("rejected", (event) => leave(event.detail));
if (storedKey()) resume();
else leave();
