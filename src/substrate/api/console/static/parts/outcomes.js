// How a request ended, in a word and in a sentence.

import { el } from "../dom.js";
import { badge } from "./notices.js";

export const OUTCOMES = {
  answered: { word: "Answered", tone: "quiet", meaning: "It was answered." },
  refused: { word: "Refused", tone: "warn", meaning: "It was not accepted, and its caller was told at once." },
  missed: { word: "Missed", tone: "bad", meaning: "It was accepted, and not finished in time." },
  cancelled: { word: "Cancelled", tone: "quiet", meaning: "Its caller hung up, or replaced it with a newer request." },
  invalid: { word: "Invalid", tone: "quiet", meaning: "The request had a mistake in it." },
  failed: { word: "Failed", tone: "bad", meaning: "The server failed while it served this request." },
  unreachable: { word: "Unreachable", tone: "bad", meaning: "It never arrived. Only its caller's report tells of it." },
};

/** Why a request was refused, missed or late, and what would help. */
export const CAUSES = {
  too_slow: { word: "Too slow", meaning: "The model is too slow for the budget, even on an idle device.",
    advice: "Allow more time, ask for less, or use a smaller model or a faster device." },
  busy: { word: "Device busy", meaning: "The device was busy with other work.", advice: "More nodes would help." },
  share: { word: "Past its share", meaning: "The tenant was past its share of the device.",
    advice: "An admin can raise its weight or its reservation." },
  cache: { word: "No cache", meaning: "The KV cache had no room.",
    advice: "Give the server more memory, or ask for fewer tokens." },
  limit: { word: "Key's limit", meaning: "The key was at one of its limits.", advice: "An admin can raise it." },
  not_ready: { word: "Not ready", meaning: "The model was loading, or the server stopping.",
    advice: "A model that is pinned stays in memory." },
};

const ON_TIME = { word: "On time", tone: "good", meaning: "It was answered within its budget." };
const LATE = { word: "Late", tone: "bad", meaning: "It was answered, but after its time." };

export function outcomeOf(trace) {
  if (trace.outcome !== "answered" || trace.on_time === null) return OUTCOMES[trace.outcome];
  return trace.on_time ? ON_TIME : LATE;
}

export function outcomeBadges(trace) {
  const { tone, word } = outcomeOf(trace);
  return el("span.badges", badge(tone, word), trace.fell_back && badge("fallback", "Fell back"));
}
