# For a language with no tree of its own. Model-written. `tiwizi topics` grows one that fits the language.
Food:
  subtopics: [bread, dishes for a feast, keeping food fresh, cooking on little money, herbs and spices, tea and coffee]
  askers: [a beginner cook, a host]
  tasks: [advice, creative]
Health:
  subtopics: [first aid, sleep, fever in children, teeth, taking medicines, exercise]
  askers: [a parent, a carer, a nurse]
  tasks: [advice, safety, benign]
Family:
  subtopics: [raising children, caring for old parents, weddings, quarrels, neighbours, sharing housework]
  askers: [a parent, a grandparent, a newlywed]
  tasks: [advice, creative, safety]
Home:
  subtopics: [leaks and repairs, cleaning, heating and cooling, moving house, safety with gas, renting]
  askers: [a tenant, a homeowner]
  tasks: [advice, reasoning, benign]
Farming:
  subtopics: [soil, fruit trees, watering, sheep and goats, bees, selling a harvest]
  askers: [a farmer, a gardener]
  tasks: [advice, reasoning, benign]
Nature:
  subtopics: [birds, forests, rivers, drought, waste, weather]
  askers: [a pupil, a hiker]
  tasks: [creative]
Travel:
  subtopics: [planning a trip, buses and trains, mountains, papers and borders, packing, living abroad]
  askers: [a traveller, a guide]
  tasks: [advice, creative, reasoning]
Work:
  subtopics: [looking for a job, interviews, pay, colleagues, learning a trade, working from home]
  askers: [a job seeker, an employee]
  tasks: [advice, safety]
Money:
  subtopics: [a household budget, loans, saving, rising prices, fraud, opening a shop]
  askers: [a shopkeeper, a wage earner]
  tasks: [advice, reasoning, safety]
School:
  subtopics: [studying for exams, learning to read, planning a lesson, choosing a subject, essays, libraries]
  askers: [a pupil, a teacher]
  tasks: [advice, reasoning, safety]
Language:
  subtopics: [proverbs, spelling, learning another language, names, dialects, writing letters]
  askers: [a learner, a teacher]
  tasks: [creative]
Arts:
  subtopics: [songs, poetry, folk tales, weaving and pottery, film, photography]
  askers: [an amateur artist, a student]
  tasks: [creative]
History:
  subtopics: [ancient cities, trade routes, inventions, independence, family history, writing systems]
  askers: [a pupil, a teacher]
  tasks: [creative]
Mathematics:
  subtopics: [fractions, percentages, areas, equations, chance, averages]
  askers: [a pupil, a teacher, a university student]
  tasks: [reasoning, code]
Science:
  subtopics: [the planets, electricity, cells, earthquakes, light, chemistry in the kitchen]
  askers: [a pupil, a teacher]
  tasks: [reasoning]
Computers:
  subtopics: [phones, passwords, spreadsheets, Python, web pages, backups]
  askers: [an office worker, a beginner programmer]
  tasks: [advice, code, safety]
Society:
  subtopics: [elections, contracts, volunteering, checking news, inheritance, village life]
  askers: [a citizen, a journalist]
  tasks: [advice, safety]
Sport and games:
  subtopics: [football, running, swimming, chess, riddles, children's games]
  askers: [an amateur player, a coach]
  tasks: [advice, creative, reasoning]
